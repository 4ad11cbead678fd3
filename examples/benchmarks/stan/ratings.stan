data {
  int N;
  array[N] int<lower=1> student;
  array[N] int<lower=1> course;
  vector[N] required;
  vector[N] y;
}
parameters {
  real mu;
  real b;
  real<lower=0> s;
  real<lower=0> t;
  real<lower=0> sigma;
  vector[3000] kind;
  vector[1000] good;
}
model {
  mu ~ normal(3, 2);
  b ~ std_normal();
  [s, t, sigma] ~ std_normal();
  kind ~ normal(0, s);
  good ~ normal(0, t);
  y ~ normal(b * required + kind[student] + (mu + good)[course], sigma);
}
