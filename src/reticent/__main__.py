from reticent.cli.main import main

raise SystemExit(main())
