from tercet.server.cli.main import main

main()
