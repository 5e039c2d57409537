"""Takes a step with the installed package, and checks its path: `check_install.py [cpu-kernel | xla]`."""

import importlib.metadata
import importlib.resources
import sys

import functional_optim as fo

opt = fo.adam(0.1)
assert abs(opt.step(1.0, 1.0, opt.init(1.0))[0] - 0.9) < 1e-6
assert sys.argv[1:] in ([], [opt.active_path()]), fo.kernel_status()
assert importlib.resources.files(fo).joinpath("py.typed").is_file()
assert fo.__version__ == importlib.metadata.version("functional_optim")
