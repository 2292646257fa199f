from interfuse.cli import main

raise SystemExit(main())
