"""Requests of three agents. Each has one system prompt, and tasks that resemble each other but all differ."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import click

_CITIES = ("Lisbon", "Osaka", "Denver", "Nairobi", "Tallinn", "Quito", "Perth", "Leeds", "Pune", "Graz")
_PEOPLE = ("Ana Ruiz", "Tom Becker", "Mei Lin", "Omar Haddad", "Ida Berg", "Raj Patel", "Zoe Clark")
_PRODUCTS = ("desk lamp", "kettle", "backpack", "keyboard", "rain jacket", "blender", "tent", "monitor")
_RESOURCES = ("invoice", "customer", "ticket", "shipment", "coupon", "review", "warehouse", "supplier")


@dataclass(frozen=True)
class Agent:
    system: str
    task: Callable[[random.Random], str]

    def tasks(self, count: int, seed: int) -> list[str]:
        rng = random.Random(seed)
        different = list(dict.fromkeys(self.task(rng) for _ in range(20 * count)))
        if len(different) < count:
            raise click.UsageError(f"an agent has only {len(different)} different tasks; ask for fewer")
        return different[:count]


def _question(rng: random.Random) -> str:
    city, year, top = rng.choice(_CITIES), rng.randint(2015, 2025), rng.randint(3, 20)
    return rng.choice(
        (
            f"Which {top} customers in {city} spent the most in {year}?",
            f"Which {top} products sold the most units in {city} in {year}?",
            f"What was the revenue of each product category from customers in {city} in {year}?",
        )
    )


def _complaint(rng: random.Random) -> str:
    product, days = rng.choice(_PRODUCTS), rng.randint(3, 30)
    problem = rng.choice(
        (
            f"My {product} arrived broken, and I want my money back.",
            f"I ordered a {product} {days} days ago and it has not come.",
            f"I was charged twice for my {product}.",
        )
    )
    return f"From {rng.choice(_PEOPLE)}, {rng.choice(_CITIES)}, order {rng.randint(10000, 99999)}: {problem}"


def _endpoint(rng: random.Random) -> str:
    resource = rng.choice(_RESOURCES)
    action = rng.choice(("returns", "deletes", "archives"))
    return f"Write the endpoint that {action} one {resource} by its id."


AGENTS = {
    "SQL": Agent(
        "You translate questions into PostgreSQL. Reply with one query and nothing else. The tables:\n"
        "customers(id, name, city)\nproducts(id, name, category, price)\n"
        "orders(id, customer_id, product_id, quantity, ordered_at)",
        _question,
    ),
    "tool calls": Agent(
        "You triage a shop's support mail. Reply only with a JSON object that has the keys tool and "
        "arguments. The tool is create_ticket. Its arguments are customer_name, city, order_id, product, "
        "category (refund, delivery or billing), priority (low, normal or high) and next_step (a sentence).",
        _complaint,
    ),
    "code": Agent(
        "You write endpoints for a FastAPI service with SQLAlchemy. The router, the models and get_db exist, "
        "so write no imports. Answer 404 if the row is missing. Reply with one Python function only.",
        _endpoint,
    ),
}
