from hpcdl.cli.app import main

main()
