"""PTX as an IR: reading and printing it, facts about it, passes over it, and its decoding."""
