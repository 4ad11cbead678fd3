"""Ten models on which NUTS takes minutes, each written once for Pyro and for NumPyro.

    model, data = load(LARGE["survey"])  # or load(LARGE["survey"], "numpyro")
    model, data = load(partial(LARGE["survey"], scale=10))  # ten times the data

`MODELS` holds these and the fourteen of `workloads`.
"""

from functools import partial

import numpy as np

from examples.benchmarks.workloads import WORKLOADS, Library, Workload, bernoulli


def clicks(lib: Library, scale: float = 1) -> Workload:
    """A logistic regression on 100,000 rows of 30 correlated columns."""
    sample, plate, dist, xp, *_ = lib

    def model(x, y):
        a = sample("a", dist.Normal(0.0, 2.5))
        w = sample("w", dist.Normal(xp.zeros(30), 1.0).to_event(1))
        with plate("rows", len(y)):
            sample("y", dist.Bernoulli(logits=a + x @ w), obs=y)

    def simulate(rng):
        rows = round(100_000 * scale)
        x = rng.normal(size=(rows, 30)) + rng.normal(size=(rows, 1))
        return x, bernoulli(rng, -2 + x @ rng.normal(0, 0.2, 30))

    return model, simulate


def survey(lib: Library, scale: float = 1) -> Workload:
    """20,000 answers under four crossed factors and an interaction, non-centred: 374 latents."""
    sample, plate, dist, *_ = lib
    levels = {"state": 50, "age": 6, "school": 5, "income": 6, "state_age": 300}

    def model(codes, male, y):
        logits = sample("mu", dist.Normal(0.0, 2.0)) + sample("b", dist.Normal(0.0, 1.0)) * male
        for column, (name, count) in enumerate(levels.items()):
            sd = sample(f"sd_{name}", dist.HalfNormal(1.0))
            with plate(f"{name}s", count):
                logits = logits + sd * sample(name, dist.Normal(0.0, 1.0))[codes[:, column]]
        with plate("rows", len(y)):
            sample("y", dist.Bernoulli(logits=logits), obs=y)

    def simulate(rng):
        rows, counts = round(20_000 * scale), list(levels.values())
        state, age, school, income = (_unbalanced(rng, count, rows) for count in counts[:4])
        codes, male = (state, age, school, income, 6 * state + age), rng.integers(0, 2, rows).astype(float)
        factors = zip([0.4, 0.3, 0.5, 0.1, 0.1], counts, codes, strict=True)
        effects = sum(rng.normal(0, sd, count)[code] for sd, count, code in factors)
        return np.stack(codes, 1), male, bernoulli(rng, 0.2 - 0.3 * male + effects)

    return model, simulate


def exam(lib: Library, scale: float = 1) -> Workload:
    """2,000 people answer 30 items, which differ in difficulty and slope: 2,063 latents."""
    sample, plate, dist, *_ = lib

    def model(y):
        mean = sample("mean", dist.Normal(0.0, 2.0))
        s = sample("s", dist.HalfNormal(2.0))
        t = sample("t", dist.HalfNormal(0.5))
        items = plate("items", y.shape[1], dim=-1)
        with items:
            hard = sample("hard", dist.Normal(mean, s))
            slope = sample("slope", dist.LogNormal(0.0, t))
        with plate("people", len(y), dim=-2):
            skill = sample("skill", dist.Normal(0.0, 1.0))
            with items:
                sample("y", dist.Bernoulli(logits=slope * (skill - hard)), obs=y)

    def simulate(rng):
        slope, skill = rng.lognormal(0, 0.3, 30), rng.normal(size=(round(2000 * scale), 1))
        return (bernoulli(rng, slope * (skill - rng.normal(0.2, 1, 30))),)

    return model, simulate


def ratings(lib: Library, scale: float = 1) -> Workload:
    """3,000 students give 60,000 ratings to 1,000 courses, centred: 4,005 latents."""
    sample, plate, dist, *_ = lib
    students, courses, rows = (round(count * scale) for count in (3000, 1000, 60_000))

    def model(student, course, required, y):
        mu = sample("mu", dist.Normal(3.0, 2.0))
        b = sample("b", dist.Normal(0.0, 1.0))
        s, t, sigma = (sample(name, dist.HalfNormal(1.0)) for name in ("s", "t", "sigma"))
        with plate("students", students):
            kind = sample("kind", dist.Normal(0.0, s))
        with plate("courses", courses):
            good = sample("good", dist.Normal(0.0, t))
        with plate("rows", len(y)):
            sample("y", dist.Normal(mu + b * required + kind[student] + good[course], sigma), obs=y)

    def simulate(rng):
        student, course = _unbalanced(rng, students, rows), _unbalanced(rng, courses, rows)
        required = bernoulli(rng, np.zeros(rows))
        kind, good = rng.normal(0, 0.33, students), rng.normal(0, 0.5, courses)
        mean = 3.2 - 0.1 * required + kind[student] + good[course]
        return student, course, required, mean + 1.2 * rng.normal(size=rows)

    return model, simulate


def returns(lib: Library, scale: float = 1) -> Workload:
    """Heavy-tailed returns on 2,500 days, whose log scale is a random walk: 2,503 latents."""
    sample, plate, dist, xp, *_ = lib

    def model(y):
        level = sample("level", dist.Normal(0.0, 1.0))
        step = sample("step", dist.HalfNormal(0.2))
        df = sample("df", dist.Gamma(2.0, 0.1))
        walk = xp.cumsum(sample("noise", dist.Normal(xp.zeros(len(y)), 1.0).to_event(1)), 0)
        with plate("days", len(y)):
            sample("y", dist.StudentT(df, 0.0, xp.exp(level + step * walk)), obs=y)

    def simulate(rng):
        days = round(2500 * scale)
        return (np.exp(0.05 * rng.normal(size=days).cumsum()) * rng.standard_t(8, days),)

    return model, simulate


def disease_map(lib: Library, scale: float = 1) -> Workload:
    """Counts on a grid of 40 by 40 areas, each with a smooth effect and a rough one: 3,204 latents."""
    sample, plate, dist, xp, *_ = lib

    def model(left, right, x, expected, y):
        mu = sample("mu", dist.Normal(0.0, 1.0))
        b = sample("b", dist.Normal(0.0, 1.0))
        smooth = sample("smooth", dist.HalfNormal(1.0))
        rough = sample("rough", dist.HalfNormal(1.0))
        with plate("areas", len(y)):
            field = sample("field", dist.Normal(0.0, 10.0))
            own = sample("own", dist.Normal(0.0, 1.0))
            sample("y", dist.Poisson(expected * xp.exp(mu + b * x + smooth * field + rough * own)), obs=y)
        lib.factor("alike", -0.5 * ((field[left] - field[right]) ** 2).sum())
        lib.factor("centred", -0.5 * (field.mean() / 0.01) ** 2)

    def simulate(rng):
        grid = np.arange(round(40 * scale) * 40).reshape(-1, 40)
        left = np.r_[grid[:-1].ravel(), grid[:, :-1].ravel()]
        right = np.r_[grid[1:].ravel(), grid[:, 1:].ravel()]
        # The field is white noise, divided in frequency by the root of the grid's Laplacian.
        laplacian = np.add.outer(*(2 - 2 * np.cos(2 * np.pi * np.fft.fftfreq(size)) for size in grid.shape))
        laplacian[0, 0] = np.inf
        field = np.fft.ifft2(np.fft.fft2(rng.normal(size=grid.shape)) / laplacian**0.5).real.ravel()
        x, expected = rng.normal(size=grid.size), rng.gamma(4, 3, grid.size)
        risk = np.exp(0.2 * x + 0.4 * field + 0.15 * rng.normal(size=grid.size))
        return left, right, x, expected, rng.poisson(expected * risk).astype(float)

    return model, simulate


def markers(lib: Library, scale: float = 1) -> Workload:
    """A regularised horseshoe: 150 rows, and 500 columns of which 5 matter. 1,003 latents."""
    sample, plate, dist, *_ = lib

    def model(x, y):
        tau = sample("tau", dist.HalfCauchy(0.01))
        sigma = sample("sigma", dist.LogNormal(0.0, 1.0))
        slab = sample("slab", dist.InverseGamma(4.0, 8.0))
        with plate("columns", x.shape[1]):
            width = tau * sample("local", dist.HalfCauchy(1.0))
            w = width * (slab / (slab + width**2)) ** 0.5 * sample("unit", dist.Normal(0.0, 1.0))
        with plate("rows", len(y)):
            sample("y", dist.Normal(x @ w, sigma), obs=y)

    def simulate(rng):
        x = rng.normal(size=(150, round(500 * scale)))
        return x, x[:, :5] @ [1.5, -1.2, 1.0, 0.8, -0.7] + rng.normal(size=150)

    return model, simulate


def patients(lib: Library, scale: float = 1) -> Workload:
    """A drug's concentration at 7 times in 400 patients, who each have three parameters: 1,208 latents."""
    sample, plate, dist, xp, *_ = lib

    def curve(xp, own, t):
        ke, volume = xp.exp(own[:, 1:2]), xp.exp(own[:, 2:])
        ka = ke + xp.exp(own[:, :1])
        return 300 / volume * ka * (xp.exp(-ke * t) - xp.exp(-ka * t)) / (ka - ke)

    def model(centre, t, y):
        mean = sample("mean", dist.Normal(centre, 1.0).to_event(1))
        sigma = sample("sigma", dist.HalfNormal(1.0))
        spread = sample("spread", dist.HalfNormal(0.5 * xp.ones(3)).to_event(1))
        floor = sample("floor", dist.HalfNormal(1.0))
        with plate("patients", len(y)):
            level = curve(xp, mean + spread * sample("own", dist.Normal(xp.zeros(3), 1.0).to_event(1)), t)
            sample("y", dist.Normal(level, floor + sigma * level).to_event(1), obs=y)

    def simulate(rng):
        centre = np.array([0.3, -2.0, 3.4])
        t = [0.3, 1, 2, 4, 8, 12, 24] * rng.lognormal(0, 0.1, (round(400 * scale), 7))
        level = curve(np, centre + 0.2 + [0.5, 0.3, 0.2] * rng.normal(size=(len(t), 3)), t)
        return centre, t, level + (0.15 + 0.1 * level) * rng.normal(size=t.shape)

    return model, simulate


def regimes(lib: Library, scale: float = 1) -> Workload:
    """A hidden Markov model, whose three states are summed out in a loop of 1,000 steps: 12 latents."""
    sample, plate, dist, xp, scan, *_ = lib

    def model(centre, y):
        move = sample("move", dist.Dirichlet(1 + 5 * xp.eye(3)).to_event(1))
        loc = sample("loc", dist.Normal(centre, 0.7).to_event(1))
        sd = sample("scale", dist.LogNormal(xp.zeros(3), 0.5).to_event(1))

        def step(belief, fit):
            joint = belief @ move * fit
            return joint / joint.sum(), joint.sum()

        evidence = scan(step, xp.ones(3) / 3, 1e-20 + xp.exp(dist.Normal(loc, sd).log_prob(y[:, None])))
        with plate("steps", len(y)):
            lib.factor("y", xp.log(evidence))

    def simulate(rng):
        centre, sd, steps = np.array([-3.0, 0.0, 3.0]), np.array([0.7, 1.0, 1.3]), round(1000 * scale)
        state = np.cumsum((rng.random(steps) < 0.1) * rng.integers(1, 3, steps)) % 3
        return centre, (centre + 0.3)[state] + sd[state] * rng.normal(size=steps)

    return model, simulate


def outbreak(lib: Library, scale: float = 1) -> Workload:
    """An epidemic as a loop over 150 days, with a contact rate for each week: 26 latents."""
    sample, plate, dist, xp, scan, *_ = lib

    def day(xp, state, rate):
        well, latent, ill = state
        new = well * (1 - xp.exp(-rate * ill))
        return (well - new, latent + new - latent / 3, ill + latent / 3 - ill / 5), latent / 3

    def model(week, y):
        start = sample("start", dist.Normal(-1.0, 0.3))
        step = sample("step", dist.HalfNormal(0.2))
        seed = sample("seed", dist.LogNormal(-9.0, 1.0))
        shape = sample("shape", dist.LogNormal(3.0, 1.0))
        moves = sample("moves", dist.Normal(xp.zeros((len(y) + 6) // 7), 1.0).to_event(1))
        contact = xp.exp(start + step * xp.cumsum(moves, 0))
        cases = 1e-3 + 3e5 * scan(partial(day, xp), (1 - 2 * seed, seed, seed), contact[week])
        with plate("days", len(y)):
            sample("y", dist.GammaPoisson(shape, shape / cases), obs=y)

    def simulate(rng):
        week, state, cases = np.arange(round(150 * scale)) // 7, (1.0, 1e-4, 1e-4), []
        for rate in np.exp(-1 + rng.normal(-0.02, 0.12, week[-1] + 1).cumsum())[week]:
            state, onsets = day(np, state, rate)
            cases.append(1e-3 + 3e5 * onsets)
        return week, rng.poisson(rng.gamma(20, np.array(cases) / 20)).astype(float)

    return model, simulate


def _unbalanced(rng: np.random.Generator, levels: int, rows: int) -> np.ndarray:
    """A level for each row, where some levels are far more common than others."""
    return rng.choice(levels, rows, p=rng.dirichlet(np.full(levels, 2.0)))


LARGE = {
    workload.__name__: workload
    for workload in (
        clicks,
        survey,
        exam,
        ratings,
        returns,
        disease_map,
        markers,
        patients,
        regimes,
        outbreak,
    )
}
MODELS = WORKLOADS | LARGE
