"""Generated data with a known structure."""

import numpy as np
import pandas as pd
from scipy.special import expit

NOISE = 0.3


def ratings(n=6000, users=120, items=80, seed=0):
    """Distinct pairs, rated by biases and two factors, plus noise of deviation NOISE."""
    rng = np.random.default_rng(seed)
    user, item = np.divmod(rng.choice(users * items, n, replace=False), items)
    p, q = rng.normal(size=(users, 3)) * 0.7, rng.normal(size=(items, 3)) * 0.7
    clean = 3 + p[user, 0] + q[item, 0] + (p[user, 1:] * q[item, 1:]).sum(axis=1)
    return pd.DataFrame({"user": user, "item": item, "rating": (clean + rng.normal(0, NOISE, n)).round(2)})


def plays(users=200, items=100, per_user=12, seed=0):
    """Each user meets only items of their own group: those with the same number modulo 5."""
    rng = np.random.default_rng(seed)
    pairs = [
        (user, 5 * item + user % 5)
        for user in range(users)
        for item in rng.choice(items // 5, per_user, replace=False)
    ]
    return pd.DataFrame(rng.permutation(pairs), columns=["user", "item"])


def clicks(n=6000, seed=0):
    """Clicks that depend on a price, and on whether site and ad match, which neither shows alone."""
    rng = np.random.default_rng(seed)
    site, ad, price = rng.integers(8, size=n), rng.integers(8, size=n), rng.lognormal(size=n).round(2)
    chance = expit(np.where(site % 2 == ad % 2, 1.5, -1.5) - 0.7 * np.log(price + 0.01))
    frame = pd.DataFrame({"site": [f"s{k}" for k in site], "ad_id": ad, "price": price})
    frame.loc[rng.random(n) < 0.05, "price"] = np.nan
    return frame.assign(click=(rng.random(n) < chance).astype(int)), chance


def split(frame):
    """The training rows, and every fifth row."""
    held = np.arange(len(frame)) % 5 == 4
    return frame[~held], frame[held]
