-- A dump of the tables that release 0.2.0 made and filled.
CREATE TABLE public.quota_entries (
    account text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL COLLATE pg_catalog."C",
    request_id text NOT NULL COLLATE pg_catalog."C",
    amount bigint NOT NULL,
    at timestamp(3) with time zone NOT NULL,
    parts jsonb NOT NULL
);
CREATE TABLE public.quota_schema (
    version bigint NOT NULL
);
CREATE TABLE public.quota_usage (
    account text NOT NULL COLLATE pg_catalog."C",
    grant_name text NOT NULL COLLATE pg_catalog."C",
    period bigint NOT NULL,
    used bigint NOT NULL
);
INSERT INTO public.quota_entries VALUES ('quota:remain:7:1', 'charge', 'a', 15, '2027-01-04 13:48:44.106+00', '[["quota", 0, 15]]');
INSERT INTO public.quota_entries VALUES ('quota:remain:7:1', 'refund', 'a', -7, '2027-01-04 13:48:44.106+00', '[["quota", 0, -7]]');
INSERT INTO public.quota_entries VALUES ('quota:remain:7:1', 'settle', 'b', 20, '2027-01-04 13:48:44.106+00', '[["quota", 0, 20]]');
INSERT INTO public.quota_entries VALUES ('quota:remain:7:1', 'charge', 'é\x00', 1, '2027-01-04 13:48:44.106+00', '[["quota", 0, 1]]');
INSERT INTO public.quota_schema VALUES (1);
INSERT INTO public.quota_usage VALUES ('quota:remain:7:1', 'quota', 0, 29);
ALTER TABLE ONLY public.quota_entries
    ADD CONSTRAINT quota_entries_pkey PRIMARY KEY (account, request_id, kind, amount);
ALTER TABLE ONLY public.quota_schema
    ADD CONSTRAINT quota_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.quota_usage
    ADD CONSTRAINT quota_usage_pkey PRIMARY KEY (account, grant_name, period);
