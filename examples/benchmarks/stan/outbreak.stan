data {
  int N;
  array[N] int<lower=1> week;
  array[N] int y;
}
parameters {
  real start;
  real<lower=0> step_;
  real<lower=0> seed;
  real<lower=0> shape;
  vector[22] moves;
}
model {
  vector[22] contact = exp(start + step_ * cumulative_sum(moves));
  vector[N] cases;
  real well = 1 - 2 * seed;
  real latent = seed;
  real ill = seed;
  for (n in 1:N) {
    real infected = well * (1 - exp(-contact[week[n]] * ill));
    cases[n] = 1e-3 + 1e5 * latent;
    well -= infected;
    ill += latent / 3 - ill / 5;
    latent += infected - latent / 3;
  }
  start ~ normal(-1, 0.3);
  step_ ~ normal(0, 0.2);
  seed ~ lognormal(-9, 1);
  shape ~ lognormal(3, 1);
  moves ~ std_normal();
  y ~ neg_binomial_2(cases, shape);
}
