"""How a step's work is laid out for one kind of device and compiler. All back ends give the same results."""
