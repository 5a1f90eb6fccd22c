from opsdispatch.bench import command

raise SystemExit(command.main())
