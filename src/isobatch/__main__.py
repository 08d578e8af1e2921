from isobatch.cli import main

main()
