"""What `import snaketune` finds after `pip install`. It hands over to workflow/snaketune/.

The wheel keeps the checkout's layout in workflow/. Jobs put that folder on PYTHONPATH and mount it
into containers, where it must bring snaketune and none of the host's other packages.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location(__name__, Path(__file__).parent / "workflow/snaketune/__init__.py")
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
