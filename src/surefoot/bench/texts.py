"""The texts of the built-in workloads. Published figures rest on them, so a change makes those figures stale."""

CHAT = (
    "Why does bread go stale faster in the fridge than on the counter?",
    "Plan a rainy weekend for a family with two small children and no car.",
    "Explain to a ten-year-old how a lock and key work.",
    "What should I check before I buy a second-hand bicycle?",
    "Tell a short story about a lighthouse keeper who is afraid of the dark.",
    "How did sailors find their position before there were satellites?",
    "Compare renting a flat with buying one, for someone who moves every five years.",
    "My tomato plants have yellow leaves. What could be wrong, and what can I do?",
    "Describe what happens in the body during a long run.",
    "Write a polite letter to a neighbour whose dog barks all night.",
    "What is inflation, and why do central banks not aim for none at all?",
    "Give me a plan for learning to draw in twenty minutes a day.",
    "Why do some birds migrate while others stay through the winter?",
    "How would you prepare for a job interview at a small firm?",
    "Explain how a river shapes a valley over thousands of years.",
    "What are the arguments for and against a four-day working week?",
)

CODE = (
    "Write a Python function that merges overlapping intervals, with a docstring and three tests.",
    "Write a Python class for a bank account with deposit, withdraw and transfer methods that check their input.",
    "Write a JavaScript function that groups an array of objects by a key, and show how to call it.",
    "Write a C function that reverses a singly linked list, and a main function that tries it.",
    "Write SQL that creates tables for authors, books and loans, and a query for the overdue loans.",
    "Write a Python script that reads a CSV file of sales and prints the total for each month.",
    "Write a Java class for a stack of integers with push, pop, peek and size methods.",
    "Write a Python function that finds the shortest path through a maze by breadth-first search.",
)

EDIT = (
    """Rename the variable `d` to `stock` in this code. Reply with the whole code and nothing else.

def restock(d, deliveries):
    for name, amount in deliveries:
        if amount <= 0:
            raise ValueError(f"bad amount for {name}: {amount}")
        d[name] = d.get(name, 0) + amount
    return d

def sell(d, name, amount):
    if d.get(name, 0) < amount:
        raise ValueError(f"not enough {name}")
    d[name] -= amount
    if d[name] == 0:
        del d[name]
    return d

def running_low(d, limit=5):
    return sorted(name for name, amount in d.items() if amount < limit)""",
    """Correct the spelling in this text. Reply with the whole text and nothing else.

The ferry leaves the harbour at seven evry morning, unless the wind is too strong. Passengers with bicycles should \
arrive twenty minutes early and wait beside the yellow gate. The crossing takes about an hour, and there is a small \
cafe on the upper deck that sells tea, coffee and sandwitches. On the island a bus meets each boat and goes to the \
village, the beach and the old copper mine. The last ferry back leaves at half past six. If you miss it, the inn \
usualy has a room, but in summer it is wise to telephone first. Dogs travel free and must be kept on a lead.""",
    """Change every port from 8080 to 9090 in this JSON. Reply with the whole JSON and nothing else.

{
  "name": "orders",
  "listen": {"address": "0.0.0.0", "port": 8080},
  "health": {"path": "/health", "port": 8080, "interval_seconds": 15},
  "database": {"name": "orders", "pool_size": 12, "timeout_seconds": 30},
  "queues": [
    {"name": "payments", "workers": 4, "retries": 3},
    {"name": "shipping", "workers": 2, "retries": 5},
    {"name": "receipts", "workers": 1, "retries": 1}
  ],
  "logging": {"level": "info", "format": "json"}
}""",
    """In this note, move the meeting from Tuesday to Thursday. Reply with the whole note and nothing else.

Dear all,

The garden committee will meet on Tuesday at six in the room behind the library. We need to agree on the price of \
a plot for next year, choose someone to look after the tool shed, and decide whether to repair the old greenhouse \
or take it down. Please read the treasurer's report before you come, and bring your key if you have one, because \
the locks will be changed next month. If you cannot come on Tuesday, leave your vote in the box by the gate.

With best wishes,
The secretary""",
)

SUMMARIZE = ("Say in one sentence what the notes above are about.",)

# Common words, each of which is one token in most vocabularies.
FILLER_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem "
    "hand part place case week company system program question work number night point home water room mother area "
    "money story fact month right study book eye job word business side kind head house service friend father power "
    "hour game line end member law car city name team minute idea body back face level office door health person art"
)
