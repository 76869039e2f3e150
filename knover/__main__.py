"""python -m knover is the knover command."""

import sys

from knover.command import main

sys.exit(main())
