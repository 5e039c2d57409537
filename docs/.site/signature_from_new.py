"""A Griffe extension for `fo.Optimizer`, which is a tuple and so takes its arguments in `__new__`."""

import griffe


class SignatureFromNew(griffe.Extension):
    """Griffe reads a class's arguments only from `__init__`."""

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        if "__new__" in cls.members and "__init__" not in cls.members:
            cls.set_member("__init__", griffe.Function("__init__", parameters=cls["__new__"].parameters))
