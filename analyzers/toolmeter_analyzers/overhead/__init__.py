"""What tool definitions and tool results cost, and what trimming them would save."""
