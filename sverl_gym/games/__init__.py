"""The SVERL games of sampled mode, played on visited states and rollouts."""
