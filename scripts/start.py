"""Does what the installed command does, from a checkout that is not installed."""

import os
import sys

sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from minikit.launch import main

main()
