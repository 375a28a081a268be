"""A Pydantic AI agent that knows nothing of Toolmeter. Run it as:

toolmeter exec --service shop -- python examples/pydantic_ai_agent.py
"""

from pydantic_ai import Agent

agent = Agent("openai:gpt-4o")


@agent.tool_plain
def stock(sku: int) -> str:
    """Count the units of a product that are in stock."""
    return f"3 units of {sku}"


print(agent.run_sync("Is product 7 in stock?").output)
