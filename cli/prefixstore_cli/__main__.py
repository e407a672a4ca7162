from prefixstore_cli.main import main

raise SystemExit(main())
