import sys

from gptmesh.cli.main import main

sys.exit(main())
