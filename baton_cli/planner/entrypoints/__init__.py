"""The planner's child processes, which load torch so that the planner need not."""
