"""Running the agent: masking, the lockstep engine, visited states, and where rollouts start."""
