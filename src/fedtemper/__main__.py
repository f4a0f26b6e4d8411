import sys

from fedtemper.cli import main

sys.exit(main())
