"""A LangGraph agent, recorded by one call to `toolmeter.instrument`."""

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import toolmeter

toolmeter.instrument(service="shop")


@toolmeter.tool
def stock(sku: int) -> str:
    """Count the units of a product that are in stock."""
    return f"3 units of {sku}"


model = ChatOpenAI(model="gpt-4o").bind_tools([stock])

graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
graph.add_node("tools", ToolNode([stock]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")

state = graph.compile().invoke({"messages": "Is product 7 in stock?"})
print(state["messages"][-1].content)
