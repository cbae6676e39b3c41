import sys

from tf_crossdev.cli import main

sys.exit(main())
