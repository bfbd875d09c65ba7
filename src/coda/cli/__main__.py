from coda.cli.main import main

main()
