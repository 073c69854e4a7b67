from fusenorm._cli import main

raise SystemExit(main())
