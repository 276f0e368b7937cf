"""`python -m fp8bridge`."""

from fp8bridge.cli import main

raise SystemExit(main())
