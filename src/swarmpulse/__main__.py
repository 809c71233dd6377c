from swarmpulse.peers.cli.main import main

raise SystemExit(main())
