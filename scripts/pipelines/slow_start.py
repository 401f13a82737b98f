"""`slow_start.py SECONDS FOLDER`: an ordinary script, after a long set-up."""

import runpy
import sys
import time
from pathlib import Path

time.sleep(float(sys.argv.pop(1)))
sys.path.insert(0, str(scripts := Path(__file__).with_name("ordinary")))
runpy.run_path(str(scripts / "torchvision_v1.py"), run_name="__main__")
