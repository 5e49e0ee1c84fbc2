"""`python -m gatework`, which is also how torchrun starts the command."""

from gatework.cli.main import main

raise SystemExit(main())
