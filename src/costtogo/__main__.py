from costtogo.cli import main

main()
