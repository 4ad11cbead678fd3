data {
  int N;
  vector[N] t;
  vector[N] y;
}
parameters {
  real<lower=0> ka;
  real<lower=0> ke;
  real<lower=0> volume;
  real<lower=0> sigma;
}
model {
  ka ~ lognormal(0.3, 0.7);
  ke ~ lognormal(-2, 0.7);
  volume ~ lognormal(3.4, 0.5);
  sigma ~ lognormal(-0.7, 0.5);
  y ~ normal(300 / volume * ka / (ka - ke) * (exp(-ke * t) - exp(-ka * t)), sigma);
}
