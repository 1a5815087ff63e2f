from nbdist.coordinator.server import main

main()
