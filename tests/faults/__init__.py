"""The state machine that tests the scheduler, and the faults that test the machine."""
