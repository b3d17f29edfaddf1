from tercet.server.cli import main

main()
