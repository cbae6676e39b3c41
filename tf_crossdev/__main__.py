"""`python -m tf_crossdev`, which is the `tf-crossdev` command."""

import sys

from tf_crossdev.cli import main

sys.exit(main())
