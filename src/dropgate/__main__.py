from dropgate.cli import main

main()
