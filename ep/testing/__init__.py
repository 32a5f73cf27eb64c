"""The rank launcher, the timer, the references and the self-test, for commands and tests alike."""
