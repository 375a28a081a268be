"""An agent of the OpenAI Agents SDK, recorded by one call to `toolmeter.instrument`."""

from agents import Agent, Runner, function_tool, set_tracing_disabled

import toolmeter

toolmeter.instrument(service="shop")
set_tracing_disabled(True)  # The SDK would otherwise upload its own traces to OpenAI.


@function_tool
@toolmeter.tool
def stock(sku: int) -> str:
    """Count the units of a product that are in stock."""
    return f"3 units of {sku}"


agent = Agent(name="Shop assistant", model="gpt-4o", tools=[stock])
print(Runner.run_sync(agent, "Is product 7 in stock?").final_output)
