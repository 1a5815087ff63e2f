from nbdist import gc_pause

with gc_pause.paused():  # A start waits for these imports, which make no garbage.
    from nbdist.agent.agent import main

main()
