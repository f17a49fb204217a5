"""`python -m minitrain COMMAND`."""

from minitrain.cli.main import main

raise SystemExit(main())
