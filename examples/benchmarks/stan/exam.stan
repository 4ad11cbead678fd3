data {
  int N;
  array[N, 30] int y;
}
transformed data {
  array[30, N] int by_item;
  for (n in 1:N) for (j in 1:30) by_item[j, n] = y[n, j];
}
parameters {
  real mean_;
  real<lower=0> s;
  real<lower=0> t;
  vector[30] hard;
  vector<lower=0>[30] slope;
  vector[N] skill;
}
model {
  mean_ ~ normal(0, 2);
  s ~ normal(0, 2);
  t ~ normal(0, 0.5);
  hard ~ normal(mean_, s);
  slope ~ lognormal(0, t);
  skill ~ std_normal();
  for (j in 1:30) by_item[j] ~ bernoulli_logit(slope[j] * (skill - hard[j]));
}
