"""The parts of an agent. Each works on trailing axes, so it serves one agent or a whole batch.

Some names are public API, and so differ from the standard terms:

    Cue             policy context             AbstractReader   message aggregator
    Ports           a router's edge inputs     Own              one agent's features
    Route           a router's output          draw             replay data
    IMPOSSIBLE      logit of a masked action   declared         counted by the method's paper
    link_scores     compute edge logits        charge()         get the communication cost
    start()         initial recurrent state    noise()          sample noise
    perceive()      preprocess an observation
"""
