from anchordlm.cli import main

main()
