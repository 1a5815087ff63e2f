from nbdist.agent.agent import main

main()
