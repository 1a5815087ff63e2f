from nbdist.host.agent import main

main()
