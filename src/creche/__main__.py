from creche.cli import main

main()
