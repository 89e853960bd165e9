"""The files that set the agent up: instructions, agents, skills and commands."""
