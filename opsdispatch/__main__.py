from opsdispatch.cli import main

raise SystemExit(main())
