"""What back ends share: their protocol, and the planner that turns a call into launches."""
