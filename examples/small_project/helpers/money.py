def cost(price, count):
    """The price of that many."""
    return price * count


def change(paid, price):
    """What is given back."""
    return paid - price


def can_afford(money, price):
    """Whether the money is enough."""
    return money >= price


def with_tip(bill, tip):
    """The bill plus the tip."""
    return bill + tip


def to_cents(amount):
    """The amount, rounded to two decimals."""
    return round(amount, 2)


def each_pays(bill, people):
    """The bill, shared equally."""
    if people < 1:
        raise ValueError("Someone must pay.")
    return bill / people
